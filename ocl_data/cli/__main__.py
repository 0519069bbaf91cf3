from ocl_data.cli import main

main()
