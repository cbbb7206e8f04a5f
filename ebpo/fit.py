"""`python -m ebpo.fit [--config FILE_OR_NAME] [key=value ...]`."""

import sys

from ebpo.processes import remove_working_directory_from_path

if __name__ == "__main__":
    remove_working_directory_from_path()
    from ebpo.cli import main

    sys.exit(main(["fit", *sys.argv[1:]]))
