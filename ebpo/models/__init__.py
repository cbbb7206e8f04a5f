"""The dynamics, energy and behavior modules, and the model rollout."""
