"""Episode rollouts, metrics, image grids and videos."""
