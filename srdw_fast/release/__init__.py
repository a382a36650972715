"""What an owner sends out: marked files and folders, their signatures, and a copy for each licensee."""
