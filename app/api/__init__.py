"""The HTTP application that each worker runs: middleware, the reading of bodies, and the routes."""
