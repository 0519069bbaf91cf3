"""All that knows of Lightning's loops, of Fabric and of Accelerate."""
