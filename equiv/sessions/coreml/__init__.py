"""A saved Core ML model, and Apple's runtime for it."""
