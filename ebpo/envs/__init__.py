"""Tasks, simulators and generated datasets."""
