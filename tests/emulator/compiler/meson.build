shared_library('nvrtc', 'nvrtc.c', soversion: cuda_major, dependencies: cuda, override_options: emulator_options,
               c_args: ['-DSOURCE_FOLDER="@0@"'.format(emulator_sources),
                        '-DDRIVER_FILE="@0@"'.format(emulated_driver.full_path())])
