"""The other processes of this user: joining them, and seeing what they hold."""
