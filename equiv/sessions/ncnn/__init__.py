"""ncnn, whose files say less about a model than a caller needs to know."""
