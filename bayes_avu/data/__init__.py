"""Image sources, decoding, splits, augmentation and corruptions."""
