// A stack and a place in the code, which can be left and taken up again.
#pragma once

#include <cstddef>

// swapcontext makes a system call at each switch, which takes most of the emulator's time. It serves the other
// processors, and the sanitizers, which must see a switch.
#if defined(__x86_64__) && defined(__ELF__) && !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)

// Pushes the registers that a callee must keep, exchanges the stack, and pops those of the other side.
extern "C" void emulator_switch(void*** from, void** to);
asm(R"(
  .pushsection .text
emulator_switch:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx, rax
  pop %\name
  .endr
  jmp *%rax
  .popsection
)");

namespace emulator {
class Coroutine {
 public:
  // `entry` must never return. The stack's end must be aligned to 16 bytes.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    top_ = reinterpret_cast<void**>(stack + bytes) - 8;  // six registers, where to go, and a return address
    top_[6] = reinterpret_cast<void*>(entry), top_[7] = nullptr;
  }
  void yield_to(Coroutine& other) { emulator_switch(&top_, other.top_); }

 private:
  void** top_;
};
}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {
class Coroutine {
 public:
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack, context_.uc_stack.ss_size = bytes, context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }
  void yield_to(Coroutine& other) { swapcontext(&context_, &other.context_); }

 private:
  ucontext_t context_;
};
}  // namespace emulator

#endif
