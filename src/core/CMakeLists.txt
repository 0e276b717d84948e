moiety_add_part(core device.cpp host_runtime.cpp target.cpp tensor.cpp text.cpp)
