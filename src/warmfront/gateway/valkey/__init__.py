"""What gateway replicas share through Valkey."""
