"""The RLJob schema, and the roles that it implies."""
