"""Tables, statistics and plots over runs."""
