"""What a run is asked to do. Nothing here imports torch, so that mistakes are refused at once."""
