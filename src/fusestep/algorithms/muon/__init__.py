"""Muon: elementwise passes on the engine, and between them an orthogonalisation of whole matrices."""
