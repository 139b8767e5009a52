"""Episodes of any gymnasium environment, played or stored."""
