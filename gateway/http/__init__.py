"""What every HTTP route is made of: its declaration, and how it reads requests and writes responses."""
