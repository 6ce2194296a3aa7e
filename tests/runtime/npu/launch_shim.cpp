// Hands a kernel's launch to the recording runtime, as the code that bisheng adds hands it to ACL.
#undef mfusion_launch

extern "C" {

using Launch = void(const void* tiling, void* const* buffers, void* workspace, void* stream);

Launch kernel_launch;
void launch_ascendc(Launch* kernel, const void* tiling, void* const* buffers, void* workspace,
                    void* stream);

void mfusion_launch(const void* tiling, void* const* buffers, void* workspace, void* stream) {
  launch_ascendc(kernel_launch, tiling, buffers, workspace, stream);
}
}
