"""What runs the two apps: this process, Flower's Simulation Runtime or a deployment."""
