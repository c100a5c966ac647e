"""The routes that take texts and pictures, under the names that other servers have given them."""
