"""What any long job needs of its process: workers, memory and progress bars."""
