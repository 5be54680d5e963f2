"""What the scripts of the CIFAR-10 study share."""
