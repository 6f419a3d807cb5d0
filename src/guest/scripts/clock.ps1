# Prints the guest's time, and a text that changes whenever it boots.
$key = 'HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management\PrefetchParameters'
$boot = try { [Microsoft.Win32.Registry]::GetValue($key, 'BootId', '') } catch { '' }
[Console]::Out.WriteLine("sandpool clock $([DateTimeOffset]::UtcNow.ToUnixTimeMilliseconds() / 1000) $boot")
