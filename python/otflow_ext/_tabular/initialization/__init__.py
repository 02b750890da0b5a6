"""The model that training starts from, which is equivalent to a Gaussian fit."""
