"""What skeletons of several kinds share."""
