"""What a running job tells of itself: Prometheus metrics, and logs."""
