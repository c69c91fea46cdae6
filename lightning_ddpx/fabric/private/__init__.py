"""Every use of a private name of Fabric."""
