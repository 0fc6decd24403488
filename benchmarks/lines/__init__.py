"""Whether a diagnosis names the line of a real converter fault, and its script shows the fault."""
