"""Whether the diagnosis of a quantised model names the layer that costs the most."""
