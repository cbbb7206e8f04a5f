"""`python -m ebpo COMMAND`."""

import sys

from ebpo.processes import remove_working_directory_from_path

if __name__ == "__main__":
    remove_working_directory_from_path()
    from ebpo.cli import main

    sys.exit(main())
