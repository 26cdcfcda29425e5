"""The user's own data: a folder of images, or any torch Dataset."""
