"""These modules list the layers and tensors of a captured program, and warn of those that stayed float."""
