"""Silent mutants of TransformerLens, which measure what lenscheck cannot see."""
