"""How long `temper ui` takes to draw many jobs and a long run."""
