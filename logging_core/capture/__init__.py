"""What `explog run` puts into the training process."""
