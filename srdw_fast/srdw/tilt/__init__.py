"""The tilt: a keyed change of the head that is a smooth function of ordinary images, so that a student learns it."""
