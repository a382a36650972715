"""The scale pattern: the mark of a quantised model, which moves whole groups of weights through their scales."""
