"""What the client, the service and the workers share. It imports none of them."""
