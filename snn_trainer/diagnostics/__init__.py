"""What makes training explain itself: health checks, watched values, and plain words for tracing errors."""
