//! Whole programs over the safe layer.

groups![];
