target_sources(moiety_cuda PRIVATE agreement.cu kernels.cu nccl.cpp progress.cu)
target_link_libraries(moiety PRIVATE ${CMAKE_DL_LIBS})
