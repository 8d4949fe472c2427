"""What every analysis shares: its plan, its set-up, the fit, the sandwich, estimates and their pooling."""
