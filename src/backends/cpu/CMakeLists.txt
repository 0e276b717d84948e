moiety_add_part(cpu backend.cpp experts.cpp isa.cpp lora.cpp plan.cpp quantized_weights.cpp
  router.cpp rows.cpp runner.cpp updater.cpp weights.cpp kernels/portable.cpp kernels/portable_backward.cpp
  backward/backward.cpp backward/factor_gradients.cpp backward/set_backward.cpp backward/worker.cpp)
target_link_libraries(moiety_cpu PRIVATE OpenMP::OpenMP_CXX)
# What GCC inlines into these loops must not depend on the size of the other files.
set_target_properties(moiety_cpu PROPERTIES UNITY_BUILD OFF)
# Whatever the build type: unoptimised, the kernels are a hundred times slower.
target_compile_options(moiety_cpu PRIVATE -O3)
# GCC would put off a step's multiplies until the next step's, and spill what they need.
target_compile_options(moiety_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_sources kernels/avx2.cpp kernels/avx2_backward.cpp)
  set(avx512_sources kernels/amx.cpp kernels/amx_backward.cpp kernels/avx512.cpp kernels/avx512_backward.cpp)
  target_sources(moiety_cpu PRIVATE ${avx2_sources} ${avx512_sources})
  set(avx2 -mavx2 -mfma -mf16c)
  set_property(SOURCE ${avx2_sources} PROPERTY COMPILE_OPTIONS ${avx2})
  set_property(SOURCE ${avx512_sources}
    PROPERTY COMPILE_OPTIONS ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vbmi -mavx512bf16)
  set_property(SOURCE isa.cpp PROPERTY COMPILE_DEFINITIONS MOIETY_X86_KERNELS)
endif()
