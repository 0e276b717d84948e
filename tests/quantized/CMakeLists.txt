moiety_add_tests(quantized checkpoints_test.cpp experts_test.cpp gpu_test.cpp quantize_test.cpp ../formats/drafts.cpp
  ../layer/scene.cpp)
target_link_libraries(test_quantized PRIVATE moiety_test_support)
