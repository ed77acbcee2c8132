"""What a log says of a model and of a controller, and the reports that tell it."""
