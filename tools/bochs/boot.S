// From the processor's reset to `start` in system_calls.cc, and the ways in and out of a system call.
// The program runs in ring 0 with interrupts off, and every address is its own physical one.

#define TOP_TABLE 0x1000
#define SECOND_TABLE 0x2000
#define DIRECTORY 0x3000

.section .text.boot, "ax"
.code16
.globl boot
boot:
  movl $SECOND_TABLE + 3, TOP_TABLE
  movl $DIRECTORY + 3, SECOND_TABLE
  movl $0x83, DIRECTORY             // two pages of 2 MiB, until `start` maps the rest
  movl $0x200083, DIRECTORY + 8
  mov $TOP_TABLE, %eax
  mov %eax, %cr3
  mov $0x50620, %eax                // PAE, OSFXSR, OSXMMEXCPT, FSGSBASE, OSXSAVE
  mov %eax, %cr4
  mov $0xC0000080, %ecx             // EFER: long mode, SYSCALL
  mov $0x101, %eax
  xor %edx, %edx
  wrmsr
  lgdt segments
  mov $0x80010033, %eax             // paging, write protection, protected mode
  mov %eax, %cr0
  ljmp $8, $long_mode

segments:                           // the unused first entry holds the table's own limit and address
  .word 15
  .long segments
  .word 0
  .quad 0x00209A0000000000

.code64
long_mode:
  mov $boot, %esp
  mov $0xD, %eax                    // XCR0: every kind of register that the processor has
  xor %ecx, %ecx
  cpuid
  xor %ecx, %ecx
  xsetbv
  mov $0xC0000081, %ecx             // STAR: the code segment of a system call
  xor %eax, %eax
  mov $8, %edx
  wrmsr
  mov $0xC0000082, %ecx             // LSTAR: its address
  mov $enter_system, %eax
  xor %edx, %edx
  wrmsr
  fninit
  call start

// Builds a `Registers` below the caller's red zone.
enter_system:
  lea -128(%rsp), %rsp
  .irp name, r11, rcx, r15, r14, r13, r12, rbp, rbx, r9, r8, r10, rdx, rsi, rdi, rax
  push %\name
  .endr
  mov %rsp, %rdi
  and $-16, %rsp
  call serve
  mov %rax, %rdi

// resume(Registers*)
.globl resume
resume:
  mov %rdi, %rsp
  .irp name, rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15, rcx
  pop %\name
  .endr
  popf
  lea 128(%rsp), %rsp
  jmp *%rcx

// One entry of 16 bytes for each exception.
.globl exception_entries
.balign 16
exception_entries:
  .set number, 0
  .rept 32
  mov $number, %edi
  jmp 1f
  .balign 16
  .set number, number + 1
  .endr
1:
  mov %rsp, %rsi
  and $-16, %rsp
  call crash

.section .note.GNU-stack, "", @progbits
