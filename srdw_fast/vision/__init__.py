"""Image classifiers and their data, as transfer learning, key samples and attacks all need them."""
