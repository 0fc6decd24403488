"""Jobs of the worker that holds one backend's runtime."""
