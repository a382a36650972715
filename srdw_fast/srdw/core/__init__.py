"""The core subnetwork: how it is chosen, taught the key samples, and put back."""
