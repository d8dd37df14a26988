"""From a bid log to a bundle, and the evidence that the bundle is right."""
