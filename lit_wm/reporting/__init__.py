"""Tables and plots of run results, compared with the published scores."""
