"""A sample of Fashion-MNIST (Zalando Research, MIT licence), for the demo."""
